# What the checks on CamVid share. mmengine allows a name in one base only, so each check applies these.
camvid_classes = ["sky", "building", "pole", "road", "pavement", "tree", "sign_symbol", "fence", "car"]
camvid_classes += ["pedestrian", "bicyclist"]
camvid = dict(data_root="data/camvid", metainfo=dict(classes=camvid_classes), reduce_zero_label=True)
camvid_schedule = [
    dict(type="LinearLR", start_factor=0.02, end=30, by_epoch=False),
    dict(type="PolyLR", power=1.0, eta_min=0.0, by_epoch=False),  # over the second half of the run
]
randomness = dict(seed=0)
