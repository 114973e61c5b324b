"""The ground-shadow detector of Lalonde, Efros and Narasimhan (ECCV 2010)."""
