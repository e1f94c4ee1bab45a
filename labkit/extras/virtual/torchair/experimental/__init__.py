"""The features that torchair calls experimental."""
