"""halfstep inside other libraries' trainers. Only the submodules import those libraries."""

__all__: list[str] = []
