from pdserve_dev import constraints
from pdserve_dev.namespaces.programs import new_packages
from pdserve_dev.pip_settings import PipSettings

LISTING = """\
:env:.index-url='https://env.example/simple?key=a'
global.index-url='https://global.example/simple'
global.extra-index-url='\\nfile:///srv/simple\\nhttps://extra.example/simple'
global.find-links='/srv/global'
install.find-links='/srv/a /srv/b'
"""


def test_pip_settings_follow_pips_precedence():
    settings = PipSettings.parse(LISTING, {"SSL_CERT_FILE": "/srv/ca.pem"})
    assert settings == PipSettings(
        index_url="https://env.example/simple?key=a",
        extra_index_urls=("file:///srv/simple", "https://extra.example/simple"),
        find_links=("/srv/a", "/srv/b"),
        cert="/srv/ca.pem",
    )


def test_uv_gets_pips_settings_unless_it_has_its_own(monkeypatch):
    monkeypatch.setattr("os.environ", {"UV_DEFAULT_INDEX": "https://uv.example"})
    environment = PipSettings.parse(LISTING, {}).uv_environment()
    assert environment["UV_DEFAULT_INDEX"] == "https://uv.example"
    assert environment["UV_FIND_LINKS"] == "/srv/a,/srv/b"
    assert "UV_TORCH_BACKEND" not in environment
    assert PipSettings().uv_environment()["UV_TORCH_BACKEND"] == "cpu"


def test_image_builds_get_no_local_folders():
    settings = PipSettings.parse(LISTING, {"SSL_CERT_FILE": "/srv/ca.pem"})
    config = settings.image_pip_conf(cert_path="/run/secrets/ca.crt")
    assert "/srv" not in config
    assert "extra-index-url = https://extra.example/simple\n" in config
    assert "cert = /run/secrets/ca.crt\n" in config


def test_constraints_leave_room_for_cuda_builds():
    pins = "nvidia-cublas==13.1\nnumpy==2.4.6\npaddlepaddle==3.3.1\ntorch==2.13.0+cpu\ntriton==3.7"
    lines = [line for line in constraints.portable(pins).splitlines() if not line.startswith("#")]
    assert lines == [
        "numpy==2.4.6",
        "paddlepaddle==3.3.1",
        "paddlepaddle-gpu==3.3.1",
        "torch<=2.13.0",
    ]


def test_upgrades_of_system_packages_are_not_unpacked():
    simulation = (
        "Remv containerd.io [1.7.27-1]\n"
        "Inst login [1:4.13-1] (1:4.13.1-0 Debian:12/stable [amd64])\n"
        "Inst libnftnl11 (1.2.4-2 Debian:12/stable [amd64])\n"
        "Conf libnftnl11 (1.2.4-2 Debian:12/stable [amd64])\n"
    )
    assert new_packages(simulation) == ["libnftnl11"]
