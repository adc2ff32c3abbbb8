"""Set-up checks. Facts are gathered once, and checks are pure functions of them."""
