"""Device meshes, sharding, kernel selection and compilation."""
