import pytest

from examples import demo
from tests.hf.hub import pretrained


def assert_only_the_stock_model_drifts(text):
    rows = [line.split() for line in text.splitlines() if line.lstrip().startswith("2^")]
    assert [row[0] for row in rows] == ["2^12", "2^17", "2^20", "2^24"]
    assert float(rows[-1][1]) > 0.1
    assert all(float(row[2]) < 1e-3 for row in rows)


def test_the_demo_answers_and_shows_the_drift(capsys):
    pretrained()
    demo.show_drift()
    text = capsys.readouterr().out
    assert "fused kernel in 30 modules" in text
    assert "scatter" in text
    assert_only_the_stock_model_drifts(text)


@pytest.mark.sweep
def test_only_the_extended_model_finds_the_phrase(capsys, monkeypatch):
    monkeypatch.setattr(demo, "SHORT_MODEL", "EleutherAI/pythia-70m")  # also trained on 2,048, and seven times as fast
    pretrained(demo.SHORT_MODEL)
    demo.show_recall()
    stock, extended = capsys.readouterr().out.splitlines()[-2:]
    assert "tiger" not in stock
    assert demo.PHRASE.strip() in extended


def test_without_the_hub_the_demo_says_so_and_uses_a_random_model(capsys, monkeypatch, tmp_path):
    for name in ("MODEL", "SHORT_MODEL"):
        monkeypatch.setattr(demo, name, str(tmp_path / "no" / "such" / "model"))
    demo.main()
    text = capsys.readouterr().out
    assert "small random model" in text.splitlines()[0]
    assert "left out" in text.splitlines()[-1]
    assert_only_the_stock_model_drifts(text)
