"""LoRA adapters as PEFT saves them.

`settings` reads an adapter's config, and `changes` says what its tensors do to the base's, once
`names` has made their names plain. `idle` tells of what they leave undone. `folder` finds the base
and lays the adapter's files over it. From those and the weights that `base` opens, `merging` makes
the merged model, and `separate` the small file that llama.cpp applies as it runs.
"""
