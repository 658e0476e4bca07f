from lisa_launcher import mhla

mhla()
