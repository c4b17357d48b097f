from simulation.tenants import Size, p99, shares_of_busy_tenants, waits_of_light_tenants


def test_busy_tenants_get_tokens_by_their_weights_across_ingresses():
    shares = shares_of_busy_tenants(0, Size(replicas=2, ingresses=2, tenants=3, seconds=30, warm_up=5))
    assert 0.9 < min(shares) <= max(shares) < 1.1


def test_a_flood_neither_refuses_nor_holds_up_light_tenants():
    size = Size(replicas=2, ingresses=2, tenants=4, seconds=15)
    (calm, _), (flooded, refused) = (waits_of_light_tenants(0, size, flood) for flood in (0, 10))
    assert len(flooded) == len(calm) > 30 and not refused and p99(flooded) < 1.5 * p99(calm)
