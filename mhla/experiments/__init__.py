"""The experiments behind `mhla experiment`. Their Python names are not a public interface.

Each module has `SIZES`, its settings for "quick", "default" and "paper", and four functions:
`run` yields the result rows of one seed, `count` says how many, `summarise` condenses and `draw` plots them.
`run` leaves out the rows in `kept`, which an interrupted run made. The others must not depend on that.
"""
