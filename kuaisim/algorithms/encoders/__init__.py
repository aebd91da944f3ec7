"""The state encoders, which map (B, WIDTH) observations to (B, STATE) states."""
