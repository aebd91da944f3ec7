from kuaisim.cli.app import main

main()
