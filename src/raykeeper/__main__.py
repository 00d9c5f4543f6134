from raykeeper.cli.main import main

main()
