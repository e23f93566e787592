from benchmarks.rows import Row


def test_the_chart_takes_only_speeds_against_another_engine():
    speed = Row("One stream", 30, "llama.cpp Q4_K_M", 20, at_least=1)
    perplexity = Row("Perplexity", 6.6, "llama.cpp Q4_K_M", 6.6, "", at_most=1.01)
    own = Row("Two stages", 30, "one stage", 31, at_least=0.85)
    assert [row for row in (speed, perplexity, own) if row.is_speed_against_an_engine] == [speed]
