import aiohttp

from cake_operator.health.gateways import GatewayPoller
from cake_operator.kube.kinds import ClusterKey, GatewayKey
from cake_planner.schema.gateway_status import GatewayStatus, ModelStatus
from tests.operator.world import fake_master

KEY = GatewayKey("ml", "models")
A, B = ClusterKey("ml", "a"), ClusterKey("ml", "b")


async def test_each_change_of_demand_queues_its_cluster_without_a_pass_of_the_gateway():
    gateways, clusters = [], []
    with fake_master() as server:
        server.status = GatewayStatus(models=[ModelStatus(name="a"), ModelStatus(name="b")])
        pod = {"metadata": {"uid": "1"}, "status": {"podIP": server.server_address[0]}}
        async with aiohttp.ClientSession() as session:
            poller = GatewayPoller(session, gateways.append, clusters.append)
            await poller.follow(KEY, {"pod": pod})
            poller.close()  # From here on, only the test polls.
            assert clusters == [A, B]

            for waiting, expected in (1, {B}), (2, set()), (0, {B}):
                clusters.clear()
                server.status.models[1].waiting = waiting
                await poller.refresh(KEY)
                assert set(clusters) == expected

            clusters.clear()
            await poller.follow(KEY, {})
            assert (clusters, gateways) == ([A, B], [])
