from robfast.cli import main

main()
