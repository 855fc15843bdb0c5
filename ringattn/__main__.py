from ringattn.cli import main

main()
