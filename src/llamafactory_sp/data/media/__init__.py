"""Images and video: references while preparing data, and pixels only on the rank that encodes them."""
