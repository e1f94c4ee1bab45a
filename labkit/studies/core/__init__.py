"""What studies share: the choice of data, a layer's evaluation, and a comparison's panels."""
