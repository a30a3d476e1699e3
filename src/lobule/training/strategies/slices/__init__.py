"""The strategy of the published methods: 2D networks that are trained stage by stage."""
