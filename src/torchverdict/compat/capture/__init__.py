"""Private parts of Dynamo, and what its graphs remember of the program."""
