"""Ray's fake node provider, with nodes that also start on a busy machine."""

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

from quadtone.cluster.ray_private import without_waiting_for_agents


class Provider(FakeMultiNodeProvider):
    def _create_node_with_resources_and_labels(self, *arguments):
        with self.lock, without_waiting_for_agents():
            return super()._create_node_with_resources_and_labels(*arguments)
