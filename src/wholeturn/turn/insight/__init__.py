"""What a turn tells about itself: where it was overruled, how sure it was, and a trace of its tokens."""
