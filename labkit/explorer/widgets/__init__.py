"""The explorer's widgets. Nothing else in labkit imports a widget toolkit."""
