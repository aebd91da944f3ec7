"""The work behind `kuaisim watch`. Start with `episodes`."""
