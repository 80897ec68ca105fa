from outsize.cli.app import main

main()
