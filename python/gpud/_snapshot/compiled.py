def way(obj):
    raise TypeError("it was made by torch.compile")
