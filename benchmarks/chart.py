"""The chart in docs/performance.md."""

from matplotlib.figure import Figure


def draw(speeds, path):
    figure = Figure(figsize=(9, 2.7), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(speeds), sharex=True, sharey=True)
    for axes, (size, peers) in zip(panels, speeds.items(), strict=True):
        colours = ["#c2571a" if name == "q8codec" else "#9aa7b8" for name in peers]
        axes.bar_label(
            axes.barh(list(peers), list(peers.values()), color=colours), fmt="%.2f", padding=3
        )
        axes.set(title=f"{size} values", xticks=[])
        axes.tick_params(left=False)
        axes.spines[:].set_visible(False)
        axes.margins(x=0.12)
    panels[0].invert_yaxis()
    figure.suptitle("Encoding float32 on one thread, in G values/s", fontweight="bold")
    figure.savefig(path)
