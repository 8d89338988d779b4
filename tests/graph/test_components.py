from headrace.graph.components import strongly_connected_components


def test_components_come_after_those_they_lead_to():
    edges = {"a": "b", "b": "cd", "c": "a", "d": "ef", "e": "d", "f": "", "g": "fa"}
    components = strongly_connected_components("ag", edges.__getitem__)
    assert [sorted(each) for each in components] == [["f"], ["d", "e"], ["a", "b", "c"], ["g"]]


def test_a_long_cycle():
    count = 100_000
    (component,) = strongly_connected_components([0], lambda vertex: [(vertex + 1) % count])
    assert len(component) == count
