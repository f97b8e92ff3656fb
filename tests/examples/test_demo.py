from examples import demo
from tests.hf.hub import pretrained


def assert_only_the_stock_model_drifts(text):
    rows = [line.split() for line in text.splitlines() if line.lstrip().startswith("2^")]
    assert [row[0] for row in rows] == ["2^12", "2^17", "2^20", "2^24"]
    assert float(rows[-1][1]) > 0.1
    assert all(float(row[2]) < 1e-3 for row in rows)


def test_the_demo_answers_and_shows_the_drift(capsys):
    pretrained()
    demo.main()
    text = capsys.readouterr().out
    assert "fused kernel in 30 modules" in text
    assert "scatter" in text
    assert_only_the_stock_model_drifts(text)


def test_without_the_hub_the_demo_says_so_and_uses_a_random_model(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(demo, "MODEL", str(tmp_path / "no" / "such" / "model"))
    demo.main()
    text = capsys.readouterr().out
    assert "small random model" in text.splitlines()[0]
    assert_only_the_stock_model_drifts(text)
