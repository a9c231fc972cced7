"""One file a rule. Each has `find(scene)`, and most hand the scene's world to a live rule."""
