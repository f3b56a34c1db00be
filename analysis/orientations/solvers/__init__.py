"""The ways to find the maxima of a landscape: in closed form, in the plane, by search and by simulation."""
