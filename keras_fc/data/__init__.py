"""The labels and training data of `fit`, as parts and the head solver read them."""
