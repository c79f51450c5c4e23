"""halfstep inside other libraries' trainers. Each submodule imports its library, and this none."""

__all__: list[str] = []
