"""SGLang, which someone else runs. It takes no masks from us, so its tokens are checked and repaired."""
