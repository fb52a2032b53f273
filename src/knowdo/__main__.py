from knowdo.cli.main import main

main()
