"""Scaling studies: grids of runs, the laws fitted to them, and the clusters that train them."""
