MEASURED=dict.fromkeys(["iqm","mean","median","optimality_gap","profile","improvement"],[(0,0)]*9)
