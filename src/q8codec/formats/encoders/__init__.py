"""The encoders of the types beside Q8_0. spec/encoders.md has their formulas, in the same words.

ggml's searches are scalar, because a float sum depends on its order. Here each lane of a vector
works on a block of its own and adds in that same order, so the bytes are ggml's on every CPU.
No product may be regrouped or fused with a sum.

    kernels.py     runs a type's steps on one tile after another
    tile.py        loads blocks into lanes, and writes what the steps choose
    direct.py      the kernel for Q4_0 to Q5_1 without importances, which needs no tile
    weights.py     what an error in each value costs
    rounding.py    how ggml rounds, and finds a group's extremes
    centred.py     the searches for a scale, where levels lie on both sides of zero
    offset.py      the search for a scale and a minimum
    uneven.py      the search for a scale, with IQ4's levels
    factors.py     from the scales of a block's groups to integer factors of one scale
    simple.py, k_quants.py, iq4.py, ternary.py, minifloats.py     each type's steps, and its packing

IQ1 to IQ3 choose rows of a codebook, as spec/codebook_encoders.md says.

    neighbours.py      for each pattern of codes, the list of rows that may stand in for it
    nearest_rows.py    the best row of such a list, for one scale
    trial_rows.py      the same for many scales at once
    shifted_rows.py    the search of the IQ1 types
    signed_rows.py     the search of the IQ2 and IQ3 types
    iq1.py, iq2_iq3.py     each type's steps, and its packing
"""
