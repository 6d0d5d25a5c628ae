from q8codec.cli import main

main()
