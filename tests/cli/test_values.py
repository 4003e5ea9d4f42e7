import pytest

from parallel_device.cli import main, values


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("simulate p.py --devices 1,024", "1024"),
        ("stress p.py --devices 256,512,1,024,2,048", "256,512,1024,2048"),
        ("run p.py --devices 1,200", "1200"),
        ("simulate p.py --devices dp=1,024,tp=2", "dp=1024,tp=2"),
        ("run p.py --hosts a:1,024", "a:1024"),
        ("stress p.py --max-switches 1,000,000", "1000000"),
        ("run p.py --timeout 3,600", "3600"),
        ("simulate p.py --devices 2 --fault fail:rank=1,step=1,000", "fail:rank=1,step=1000"),
        ("calibrate --devices 1,024", "1024"),
    ],
)
def test_a_comma_inside_a_number_gets_a_question(line, meant, capsys):
    *words, _ = line.split()
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert f"do you mean '{meant}'?" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="0"):  # values are read before the help is given
        main([*words, meant, "--help"])


def test_a_list_of_large_counts_is_a_list():
    assert values.several_devices("1,128,1024") == [1, 128, 1024]
