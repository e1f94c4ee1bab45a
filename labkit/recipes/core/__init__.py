"""What recipes share: the layer that they make, common chains, and the error budget."""
