from hpcfl.cli import main

main()
