"""`xpcs`: the multi-tau intensity autocorrelation g2 of each region, over a series."""
