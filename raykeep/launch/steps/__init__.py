"""The parts of the level Steps, at which a training outside Ray has each step's state kept."""
