"""One rank's view of its replica's mesh: a process group for each axis."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Self, cast

import torch.distributed as dist

from ...api.mesh import Axis, Mesh
from ...loader.shard import Ranks


@dataclass(frozen=True)
class MeshGroups:
    """The ranks that this one shares each kind of work with. The default is a replica of one rank."""

    tp: Ranks = field(default_factory=Ranks)
    sp: Ranks = field(default_factory=Ranks)
    cfg: Ranks = field(default_factory=Ranks)

    @classmethod
    def create(cls, mesh: Mesh, backend: str, timeout: timedelta) -> Self:
        """Every rank of the default process group must call this, since torch makes each group with them all."""

        def along(axis: Axis) -> Ranks:
            if getattr(mesh, axis) == 1:
                return Ranks()
            own, _ = dist.new_subgroups_by_enumeration(mesh.groups(axis), timeout, backend)
            return Ranks.of(cast(dist.ProcessGroup, own))

        return cls(along("tp"), along("sp"), along("cfg"))

    @property
    def mesh(self) -> Mesh:
        return Mesh(self.tp.size, self.sp.size, self.cfg.size)
