"""Reading a built Keras model, ours or a user's."""
