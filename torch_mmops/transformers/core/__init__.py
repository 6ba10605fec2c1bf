"""What a patch is, how one is put on a module, and when it runs. Nothing here knows a kind of layer."""
