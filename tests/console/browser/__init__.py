"""A package, so that its tests share one browser and one fleet, which end with it."""
