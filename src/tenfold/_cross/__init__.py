"""Cross approximation: a model of a function from a few of its values on a grid."""
