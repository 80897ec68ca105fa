"""Keeping other threads' writes safe while a storage moves."""
