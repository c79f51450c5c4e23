"""What the op packages share. Nothing here is public: siblings pin core's exact version."""

__all__: list[str] = []
