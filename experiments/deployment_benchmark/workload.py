"""The work that both frameworks do: four clients each return the model plus one, and the server averages."""

CLIENTS = 4
SHAPES = {
    "small": [(200, 784), (200,), (200, 200), (200,), (10, 200), (10,)],  # 0.8 MB
    "large": [(750, 750), (750,)] * 20,  # 45 MB
}
