"""Does each generated kernel store what its part of the graph gives, from the inputs that it really had?"""
