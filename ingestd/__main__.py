import sys

from ingestd.service.hangup import block_hangups


def main() -> None:
    # Before the imports, which take long enough for a reload to arrive meanwhile.
    if sys.argv[1:2] == ["run"]:
        block_hangups()
    from ingestd.cli import main as cli

    cli.main()


if __name__ == "__main__":
    main()
