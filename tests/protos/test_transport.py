from quadtone.protos.transport import free_port, listen


def test_a_free_port_goes_only_to_a_server_that_names_it():
    ports = {free_port() for _ in range(100)}
    for _ in range(2000):
        with listen("127.0.0.1", 0) as other:
            assert other.getsockname()[1] not in ports
    with listen("127.0.0.1", port := ports.pop()) as server:
        assert server.getsockname()[1] == port
